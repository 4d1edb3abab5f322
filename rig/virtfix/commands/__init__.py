"""One module per command. Each defines `command`; the file's name is the command's."""
