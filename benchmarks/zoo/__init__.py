"""Many small, diverse classifiers, and each attack's regret on them."""
