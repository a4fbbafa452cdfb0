"""One module for each kind of handler. Each has load(setup), which gives a Dialect."""
