"""Darknet .cfg files, by the rules of its parser.c."""
