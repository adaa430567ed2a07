"""Confines a program with Landlock and seccomp, which need neither privileges nor namespaces.

Landlock limits the files that the program opens, and the processes that it signals or traces. It does not cover a
file's mode and times, it cannot tell one process's folder in /proc from another's, and it knows ports but not hosts.
So a seccomp filter hands those system calls to a broker, which is the program's parent, and refuses what neither
covers. Nothing here relies on proot, which runs inside the confinement.

The caller can rewrite its memory, or swap a descriptor, after the broker has looked. So the broker carries out such a
call itself, on its own copy of the arguments. It lets a call go on only if the arguments that matter are plain
numbers, or if Landlock will judge the call again.

What stays visible is whether a host path exists, what `stat` and `readlink` say of it, and the ids of host processes.
"""
