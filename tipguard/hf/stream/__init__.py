"""One reply as an iterator of text, with rewinds."""
