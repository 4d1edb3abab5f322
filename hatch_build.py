"""Build hook: a wheel carries the stacks and the rig's own data."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class WheelHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        root = Path(self.root)
        stacks = [manifest.parent for manifest in root.glob("*/stack.toml")]
        rig_data = [path for path in (root / "rig").iterdir() if path.name != "virtfix"]
        for path in (*stacks, *rig_data):
            build_data["force_include"][str(path)] = f"virtfix/data/{path.relative_to(root)}"
