import subprocess

import pytest

from tests.support import STEPWATCH, clean_environment


@pytest.fixture
def write(tmp_path):
    def written(content, name="log.txt"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return written


@pytest.fixture(scope="session")
def command():
    def imported(*arguments):
        line = [*STEPWATCH, "import", *map(str, arguments)]
        return subprocess.run(line, env=clean_environment(), capture_output=True, text=True)

    return imported
