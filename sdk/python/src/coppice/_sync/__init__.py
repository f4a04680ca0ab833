"""The synchronous SDK. All of it but `runtime` is generated from `_async`."""
