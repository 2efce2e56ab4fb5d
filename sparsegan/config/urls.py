"""Recognize and validate the URL of a served model."""

import re

from sparsegan.utils.errors import ConfigError


def is_model_url(spec: object) -> bool:
    """Return whether `spec` is an HTTP URL. Raise if it could hold credentials: runs store it."""
    if not (isinstance(spec, str) and re.match(r"https?://", spec, re.IGNORECASE)):
        return False
    if re.search(r"[@?#]", spec):
        raise ConfigError(
            "A model URL must have no credentials, query or fragment. Pass a token in the "
            "environment variable SPARSEGAN_TOKEN."
        )
    return True
