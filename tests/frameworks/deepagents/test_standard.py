"""LangChain's own suite for sandbox back ends."""

from collections.abc import Iterator

import pytest
from e2b import Sandbox
from langchain_e2b import E2BSandbox
from langchain_tests import integration_tests


class TestCoppice(integration_tests.SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self) -> Iterator[E2BSandbox]:
        with Sandbox.create(timeout=3600, memory_mb=256) as sandbox:
            yield E2BSandbox(sandbox=sandbox)
