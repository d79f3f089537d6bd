"""Iterative methods. They see their long vectors only through the interfaces of `_spaces`."""
