# Generated from ../_async/environments.py by `make generate`: do not edit.
"""The client's calls about environments."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, Unpack

from sandlot import _inputs
from sandlot import v1 as pb
from sandlot._sync.calls import Calls


class EnvironmentCalls:
    _calls: Calls

    def create_environment(
        self, id: str | None = None, *, git_url: str, **settings: Unpack[_inputs.EnvironmentSettings]
    ) -> pb.Environment:
        """Takes the fields of `sandlot.v1.Environment`. The same id and settings again change nothing."""
        environment = _inputs.environment({"id": id or _inputs.new_id(), "git_url": git_url, **settings})
        request = pb.CreateEnvironmentRequest(environment=environment)
        return self._calls.unary(self._calls.environments.CreateEnvironment, request)

    def environment(self, environment_id: str) -> pb.Environment:
        request = pb.GetEnvironmentRequest(id=environment_id)
        return self._calls.unary(self._calls.environments.GetEnvironment, request)

    def environments(self) -> Iterator[pb.Environment]:
        method = self._calls.environments.ListEnvironments
        for page in self._calls.pages(method, pb.ListEnvironmentsRequest()):
            yield from page.environments

    def update_environment(
        self, environment_id: str, *, git_url: str = "", **settings: Unpack[_inputs.EnvironmentSettings]
    ) -> pb.Environment:
        """Replaces the fields that are given, even with empty values; all others stay."""
        fields: dict[str, Any] = {**settings, "git_url": git_url} if git_url else {**settings}
        request = pb.UpdateEnvironmentRequest(id=environment_id, environment=_inputs.environment(fields))
        request.update_mask.paths.extend(fields)
        return self._calls.unary(self._calls.environments.UpdateEnvironment, request)

    def delete_environment(self, environment_id: str) -> None:
        request = pb.DeleteEnvironmentRequest(id=environment_id)
        self._calls.delete(self._calls.environments.DeleteEnvironment, request)

    def build_environment(
        self, environment_id: str, on_output: Callable[[str], object] | None = None
    ) -> pb.Build:
        """Builds it anew. A build that fails raises FailedPrecondition, and leaving cancels it."""
        request, build = pb.BuildEnvironmentRequest(id=environment_id), pb.Build()
        stream = self._calls.resuming(self._calls.environments.BuildEnvironment, request, heartbeats=True)
        with closing(stream) as responses:
            for response in responses:
                if on_output and response.output:
                    on_output(response.output)
                build = response.build
        return build

    def cancel_build(self, environment_id: str) -> None:
        self._calls.unary(self._calls.environments.CancelBuild, pb.CancelBuildRequest(id=environment_id))
