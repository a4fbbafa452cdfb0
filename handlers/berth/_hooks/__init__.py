"""Users' code around a model that the server runs itself."""
