"""Other libraries' environments. Each library's module has `names()` and `make(name)`."""
