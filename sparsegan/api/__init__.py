"""One typed function for each command. `sparsegan` exports them lazily."""
