"""Which settings hold a secret, going by their keys. Keys are compared without case."""

import re

# Iceberg's, obstore's and libpq's secrets whose names do not end in one of `_LAST_WORDS`.
_KEYS = {
    "adls.auth.shared-key.account.key",
    "gcs.decryption-key",
    "gcs.encryption-key",
    "header.authorization",
    "header.cookie",
    "header.proxy-authorization",
    "header.x-api-key",
    "s3.sse.key",
}
_PREFIXES = ("adls.connection-string.", "adls.sas-token.", "urn:ietf:params:oauth:token-type:")
# Custom catalogs and Hadoop's connectors have keys of their own.
_LAST_WORDS = ("password", "secret", "token", "credential", "secretkey", "saskey")
_PHRASES = ("accesskey", "accountkey", "clientsecret")

# For `spark.redaction.regex`, which only hides values from view, and so may hide too many.
SPARK_REDACTION = "(?i)secret|password|token|credential$|access[._-]?key|account[._-]?key|sas[._-]"


def is_secret(key: str) -> bool:
    """True of `jdbc.password` and `s3.sse.key`, and not of `token-expires-in-ms`."""
    key = key.lower()
    letters = re.sub("[^a-z]", "", key)
    named = letters.endswith(_LAST_WORDS) or any(phrase in letters for phrase in _PHRASES)
    return named or key in _KEYS or key.startswith(_PREFIXES)
