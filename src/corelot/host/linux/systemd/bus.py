"""Calls to systemd and logind over D-Bus."""

import os
from typing import Any

from corelot.model.errors import CorelotError

SYSTEMD, LOGIND = "org.freedesktop.systemd1", "org.freedesktop.login1"

_TIMEOUT_SECONDS = 30
_PROPERTIES = "org.freedesktop.DBus.Properties"


class Manager:
    """The connection is made at the first call, and again after it has failed."""

    def __init__(self, *, of_user: bool, service: str = SYSTEMD) -> None:
        self.of_user, self._service = of_user, service
        self.path = "/" + service.replace(".", "/")
        self._connection: Any = None

    def call(self, method: str, signature: str = "", *arguments: object) -> Any:
        return self._send(self.path, f"{self._service}.Manager", method, signature, arguments)

    def get(self, path: str, interface: str, name: str) -> Any:
        return self._send(path, _PROPERTIES, "Get", "ss", (f"{self._service}.{interface}", name))[1]

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def _send(
        self, path: str, interface: str, method: str, signature: str, arguments: tuple[object, ...]
    ) -> Any:
        import jeepney  # Machines without systemd never need it.
        from jeepney.io.blocking import open_dbus_connection

        address = jeepney.DBusAddress(path, self._service, interface)
        message = jeepney.new_method_call(address, method, signature or None, arguments)
        try:
            self._connection = self._connection or open_dbus_connection(
                self._address(), auth_timeout=_TIMEOUT_SECONDS
            )
            reply = self._connection.send_and_get_reply(message, timeout=_TIMEOUT_SECONDS)
        except (OSError, ValueError) as error:
            self.close()
            cause = str(error) or "no answer"
            raise CorelotError(f"systemd cannot be reached: {cause}") from None
        if reply.header.message_type is jeepney.MessageType.error:
            raise CorelotError(f"systemd refused {method}: {' '.join(map(str, reply.body))}")
        return reply.body[0] if reply.body else None

    def _address(self) -> str:
        # The user's is not taken from the environment: cron has none, and sudo has another's.
        return f"unix:path={runtime_folder()}/bus" if self.of_user else "SYSTEM"


def runtime_folder() -> str:
    uid = os.geteuid()
    return f"/run/user/{uid}" if uid else "/run"
