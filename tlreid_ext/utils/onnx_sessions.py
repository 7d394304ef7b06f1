"""ONNX Runtime's sessions on the CPU."""

import os
from typing import Any, override

from ..errors import UserError, get_first_line

# ONNX Runtime's official builds send usage events to Microsoft unless this is set before they initialize.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_FATAL_SEVERITY = 4  # errors are raised as exceptions, so they need not be logged too


class SessionCache:
    """The sessions of one graph, which are created on first use for each process and thread count.

    Args:
        content: The serialized model, without external data.
        source: What error messages call the graph.
    """

    def __init__(self, content: bytes, source: str) -> None:
        self.content, self.source = content, source
        self._sessions: dict[tuple[int, int], Any] = {}

    def get_session(self, thread_count: int) -> Any:
        """Return the session that runs each operator on `thread_count` threads."""
        key = os.getpid(), thread_count  # a forked process has none of a session's threads
        if key not in self._sessions:
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = thread_count, _FATAL_SEVERITY
            options.add_session_config_entry("session.force_spinning_stop", "1")  # frees the cores between calls
            try:
                self._sessions[key] = onnxruntime.InferenceSession(self.content, options, ["CPUExecutionProvider"])
            except Exception as error:  # ONNX Runtime's errors have no common base class
                raise UserError(
                    f"ONNX Runtime cannot load {self.source} ({get_first_line(error)}); copy or export it again"
                ) from error
        return self._sessions[key]

    @override
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sessions": {}}
