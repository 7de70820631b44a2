"""A sandbox's seccomp filter. It closes what namespaces leave open, and shows the warden requests for memory."""

import errno
import struct

# Each processor's name in the kernel's audit header, and its place in the pairs of numbers below.
MACHINES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}

_MMAP, _CLONE = (9, 222), (56, 220)
_TAKE_MEMORY = {"mmap": _MMAP, "brk": (12, 214), "mremap": (25, 216)}
_REFUSED = {
    # Some kinds of socket, such as a virtual machine's to its host, pass through a network namespace.
    "socket": (41, 198),
    # These hold memory that is in no address space, and so would not be counted.
    "memfd_create": (319, 279),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    "mq_open": (240, 180),
    "vmsplice": (278, 75),
    "setsockopt": (54, 208),
    "fallocate": (285, 47),
    # These reach the user's keyring and the kernel's log, or use up what the whole machine shares.
    "keyctl": (250, 219),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "syslog": (103, 116),
    "inotify_init": (253, None),
    "inotify_init1": (294, 26),
    "fanotify_init": (300, 262),
    "io_setup": (206, 0),
    "bpf": (321, 280),
    "userfaultfd": (323, 282),
    "perf_event_open": (298, 241),
    # These could hide a process from the warden, or give it privileges.
    "unshare": (272, 97),
    "setns": (308, 268),
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "seccomp": (317, 277),
    "prctl": (157, 167),
    # An access list is another way to change a file's mode.
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
}
# Root owns the machine's /dev/null, and needs no privilege to change its mode. These succeed and do nothing.
_IGNORED = {"chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53)}
# Calls from Linux 5.1 on, io_uring and clone3 among them, seem not to exist. The C library then uses the older ones.
_FIRST_NEW_CALL = 424

_UNTRACED_OR_NEW_USER = 0x00800000 | 0x10000000  # flags of clone
_SHARED_AND_ANONYMOUS = 0x01 | 0x20  # flags of mmap, for memory that stays whole while one page of it is mapped

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER_AT, _MACHINE_AT, _ARGUMENTS_AT = 0, 4, 16
_ALLOW, _TRACE, _ERROR = 0x7FFF0000, 0x7FF00000, 0x00050000

Instruction = tuple[int, int, int, int]  # the operation, how many to skip if true and if false, and the operand


def filter_for(machine: str) -> bytes:
    """Return the filter as classic BPF, which bubblewrap's `--seccomp` reads."""
    audit_name, place = MACHINES[machine]
    refuse, absent = _step(_RETURN, _ERROR | errno.EPERM), _step(_RETURN, _ERROR | errno.ENOSYS)
    code = [_step(_LOAD, _MACHINE_AT), (_IF_EQUAL, 1, 0, audit_name), absent]
    code += [_step(_LOAD, _NUMBER_AT), (_IF_AT_LEAST, 0, 1, _FIRST_NEW_CALL), absent]
    flags = [_step(_LOAD, _ARGUMENTS_AT), _step(_AND, _UNTRACED_OR_NEW_USER)]
    code += _if_equal(_CLONE[place], [*flags, *_if_equal(0, [_step(_RETURN, _ALLOW)]), refuse])
    flags = [_step(_LOAD, _ARGUMENTS_AT + 3 * 8), _step(_AND, _SHARED_AND_ANONYMOUS)]
    code += _if_equal(_MMAP[place], [*flags, *_if_equal(_SHARED_AND_ANONYMOUS, [refuse]), _step(_LOAD, _NUMBER_AT)])
    for calls, then in ((_TAKE_MEMORY, _step(_RETURN, _TRACE)), (_REFUSED, refuse), (_IGNORED, _step(_RETURN, _ERROR))):
        for numbers in calls.values():
            if (number := numbers[place]) is not None:
                code += _if_equal(number, [then])
    return b"".join(struct.pack("HBBI", *each) for each in [*code, _step(_RETURN, _ALLOW)])


def _step(operation: int, operand: int) -> Instruction:
    return operation, 0, 0, operand


def _if_equal(value: int, then: list[Instruction]) -> list[Instruction]:
    return [(_IF_EQUAL, 0, len(then), value), *then]
