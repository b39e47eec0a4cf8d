"""The tokens and access checks of the stand-in for kernel32. There is one user."""
# ruff: noqa: N802

import ctypes

from tests.support.kernel32_jobs import FailedError, fill, only_fields
from tests.support.windows_machines import laid_out

USER = "S-1-5-21"
_DESCRIPTORS = [""]  # By address. The code keeps them for longer than a test lasts.


def check_access(caller, thing, *, to_change):
    """The default list of an elevated token leaves its user out, and its label is high."""
    listed = f"(A;;GA;;;{USER})" in thing.descriptor
    if thing.elevated and not caller.elevated and (to_change or not listed):
        raise FailedError(5)


class SecurityFunctions:
    """A part of `Kernel32`."""

    def _descriptor_in(self, attributes):
        if attributes is None:
            return ""
        size, address = only_fields(attributes.raw, 24, (0, 4), (8, 8))
        assert size == 24
        return _DESCRIPTORS[address]

    def ConvertStringSecurityDescriptorToSecurityDescriptorW(self, text, revision, address, size):
        assert revision == 1
        fill(address, laid_out(8, (0, 8, len(_DESCRIPTORS))))
        _DESCRIPTORS.append(text)

    def SetKernelObjectSecurity(self, handle, parts, address):
        assert parts == 4  # The access list, and not the label.
        self._get(handle, object, 0x40000).descriptor = _DESCRIPTORS[address].partition("S:")[0]

    def GetKernelObjectSecurity(self, handle, parts, buffer, size, length):
        """The administrators own what an elevated process makes."""
        fill(length, laid_out(4, (0, 4, 32)))
        if size < 32:
            raise FailedError(122)
        owner = 18 if self._get(handle, object, 0x20000).elevated else 21
        fill(buffer, laid_out(32, (4, 4, 20), (20, 1, 1), (21, 1, 1), (27, 1, 5), (28, 4, owner)))

    def GetTokenInformation(self, token, kind, buffer, size, length):
        self._get(token, str, 0x8)
        assert size == len(buffer or b"")
        authority, last = {1: (5, 21), 25: (16, 0x3000 if self.caller.elevated else 0x2000)}[kind]
        fill(length, laid_out(4, (0, 4, 28)))
        if size < 28:
            raise FailedError(122)
        sid = laid_out(12, (0, 1, 1), (1, 1, 1), (7, 1, authority), (8, 4, last))
        fill(buffer, laid_out(16, (0, 8, ctypes.addressof(buffer) + 16)) + sid)

    def LookupPrivilegeValueW(self, system, name, identifier):
        assert name == "SeIncreaseBasePriorityPrivilege"
        fill(identifier, laid_out(8, (0, 8, 14)))

    def OpenProcessToken(self, process, rights, token):
        fill(token, laid_out(8, (0, 8, self._handle("token", rights))))

    def AdjustTokenPrivileges(self, token, disable_all, state, *_):
        self._get(token, str, 0x20)
        assert (disable_all, state.raw) == (False, laid_out(16, (0, 4, 1), (4, 8, 14), (12, 4, 2)))
