"""What each file imports, defines, calls and changes, read from its syntax tree alone."""
