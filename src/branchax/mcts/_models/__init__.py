"""The users' models, checked and put into the form that the engine calls."""
