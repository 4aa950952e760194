"""The operands and calls that several test files use, in a module for each op or its backward."""
