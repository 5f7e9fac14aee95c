"""The methods that concern the daemon as a whole."""

from ringway.connection import Connection
from ringway.results import ConfigEntry, Reactors, Subsystem, Version


class FrameworkMethods(Connection):
    """Start-up, configuration and shutdown."""

    def framework_get_subsystems(self) -> list[Subsystem]:
        """List the subsystems, each after those that it depends on."""
        result: list[Subsystem] = self._invoke("framework_get_subsystems")
        return result

    def framework_get_config(self, name: str) -> list[ConfigEntry]:
        """Return the calls that would rebuild a subsystem."""
        result: list[ConfigEntry] = self._invoke("framework_get_config", name=name)
        return result

    def framework_get_reactors(self) -> Reactors:
        """Describe the reactors."""
        result: Reactors = self._invoke("framework_get_reactors")
        return result

    def framework_start_init(self) -> None:
        """Finish the start of a daemon that was run with --wait-for-rpc."""
        self._invoke("framework_start_init")

    def framework_wait_init(self) -> None:
        """Return once the daemon has finished starting."""
        self._invoke("framework_wait_init")

    def rpc_get_methods(self, *, current: bool | None = None) -> list[str]:
        """List all methods, or with `current` those that may be called now."""
        result: list[str] = self._invoke("rpc_get_methods", current=current)
        return result

    def spdk_get_version(self) -> Version:
        """Return the daemon's version."""
        result: Version = self._invoke("spdk_get_version")
        return result

    def spdk_kill_instance(self, sig_name: str = "SIGTERM") -> None:
        """Have the daemon send itself a signal."""
        self._invoke("spdk_kill_instance", sig_name=sig_name)
