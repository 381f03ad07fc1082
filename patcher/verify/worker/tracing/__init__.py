"""The process that runs a user's script on tensors that take no memory."""
