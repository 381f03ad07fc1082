"""Text in, findings and candidate patches out. Nothing here touches a file, a process or a GPU."""
