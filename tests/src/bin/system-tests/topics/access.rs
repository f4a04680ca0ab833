//! Tokens and signed URLs end with the key that obtained them, or when their sandbox's are revoked.

cases! {}
