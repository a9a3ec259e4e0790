"""The store and the transport as clients and workers share them, and the operations that both perform."""
