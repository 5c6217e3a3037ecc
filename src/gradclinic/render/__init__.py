"""Turns plain data into HTML and SVG. Every piece of the user's text is escaped here."""
