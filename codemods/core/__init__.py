"""The integer core. It knows no language and no names."""
