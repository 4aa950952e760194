"""The training suites: dropout, and each op and the model with all their gradients."""
