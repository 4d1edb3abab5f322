"""A small project, its history and a stack for it, to stand in for Open vSwitch and Linux."""

import subprocess
import tarfile

IDENTITY = ("-c", "user.name=Tester", "-c", "user.email=tester@example.org")


def function(name, body="return 0;"):
    steps = "".join(f"    {name}_count += {step};\n" for step in range(4))
    return f"static int {name}_count;\n\nint {name}(void)\n{{\n{steps}    {body}\n}}\n\n"


SOURCE = "".join(map(function, ("start", "dispatch", "poll", "report", "stop")))
FILES = {
    "NEWS": "Release 1\n---------\nFirst.\n",
    "lib/widget.c": SOURCE,
    "lib/main.c": "int poll(void);\n\nint main(void)\n{\n    return poll();\n}\n",
}
STACK = """\
summary = "A stand-in"
licence = "Apache-2.0"

[series.core]
component = "{component}"
markers = [{{ file = "lib/widget.c" }}]

[fixes.fast-dispatch]
summary = "Fast dispatch"
scenario = "widget-storm"
affects = [{{ file = "lib/widget.c" }}]
request = {{ impact = "Dispatch is slow.", risk = "It may misroute.", steps = ["Dispatch."] }}

[[fixes.fast-dispatch.upstream]]
id = "{prerequisite}"
role = "prerequisite"
shown_by = [{{ file = "lib/widget.c", has = ["prepared"] }}]

[[fixes.fast-dispatch.upstream]]
id = "{main}"
shown_by = [{{ file = "lib/widget.c", within = "dispatch", has = ["by_cpu"] }}]

[[fixes.fast-dispatch.upstream]]
id = "{follow_up}"
role = "follow-up"
does = "stops a leak"
shown_by = [{{ file = "lib/widget.c", has = ["no_leak"] }}]

[fixes.quiet-poll]
summary = "Polls that are 100% quiet"
warning = "Polls are quiet now."

[fixes.loud-report]
summary = "Loud reports"
default = false
"""
QUIET = "".join(f"int quiet_{step} = {step};\n    " for step in range(5)) + "return 42;"


def git(folder, *words):
    argv = ["git", "-C", folder, *IDENTITY, *words]
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout


def write(folder, files=FILES):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def commit(folder, message):
    if not (folder / ".git").exists():
        git(folder, "init")
    git(folder, "add", "--all")
    git(folder, "commit", "--message", message)
    return git(folder, "rev-parse", "--short=12", "HEAD").strip()


def edit(folder, name, old, new):
    text = (folder / name).read_text()
    assert old in text
    (folder / name).write_text(text.replace(old, new, 1))


def rewrite(folder, name, body, old="return 0;"):
    edit(folder, "lib/widget.c", function(name, old), function(name, body))


def tarball(folder, target, top="widget-1.0"):
    with tarfile.open(target, "w:gz") as archive:
        archive.add(folder, top)
    return target


def upstream(folder):
    """Returns the ids of the three commits of upstream's cure."""
    commit(write(folder), "Start")
    edit(folder, "NEWS", "Release 1\n", "Release 2\n---------\nSecond.\n\nRelease 1\n")
    rewrite(folder, "start", "return 0; /* unrelated */")
    commit(folder, "Move on")
    edit(
        folder, "lib/widget.c", "static int dispatch_count;", "static int dispatch_count, prepared;"
    )
    ids = {"prerequisite": commit(folder, "Prepare")}
    rewrite_tail = "    dispatch_count += 3;\n    return 0;"
    edit(
        folder,
        "lib/widget.c",
        rewrite_tail,
        "    dispatch_count += 3;\n    int by_cpu = 0;\n    return by_cpu;",
    )
    edit(folder, "NEWS", "Second.\n", "Second.\nDispatch by CPU.\n")
    ids["main"] = commit(folder, "Dispatch by CPU\n\nIt is faster.")
    rewrite(folder, "stop", "int no_leak = 0;\n    return no_leak;")
    ids["follow_up"] = commit(folder, "Stop a leak")
    git(folder, "tag", "v2.0")
    return ids


def stack(folder, scratch, ids, component="widget"):
    """Our side: an equivalent of upstream's cure, and two fixes that upstream lacks."""
    commit(write(scratch), "Start")

    def patch(subject, fix, status="Pending"):
        trailers = f"Virtfix-Fix: {fix}\nUpstream-Status: {status}\nVerified: applies"
        commit(scratch, f"{subject}\n\nWhy.\n\n{trailers}")

    rewrite(scratch, "dispatch", "return dispatch_count - dispatch_count;")
    patch("Dispatch our way", "fast-dispatch", f"Equivalent [{', '.join(ids.values())}]")
    rewrite(scratch, "poll", QUIET)
    edit(scratch, "NEWS", "First.\n", "First.\nQuiet polls.\n")
    write(scratch, {"doc/quiet.txt": "Polls are quiet.\n"})
    patch("Poll quietly", "quiet-poll")
    rewrite(scratch, "report", "return 1;")
    patch("Report loudly", "loud-report")
    git(scratch, "format-patch", "-3", "--zero-commit", "--no-signature", "-o", folder / "core")
    (folder / "stack.toml").write_text(STACK.format(component=component, **ids))


SPEC = """\
Name:           widget
Version:        1.0
Release:        7%{?dist}
Summary:        A stand-in
License:        Apache-2.0
Group:          Applications/System
URL:            https://example.org/
Source0:        https://example.org/%{name}-%{version}.tar.gz
@PATCHES@

%global debug_package %{nil}

%description
It stands in for a vendor's package.

%prep
@PREP@

%build
gcc -pie -s -o widget lib/*.c

%install
install -D widget %{buildroot}%{_bindir}/widget

%files
%{_bindir}/widget

%changelog
* Mon Jan 05 2026 Vendor <vendor@example.org> - 1.0-7
- Build it
"""
#: Gives the tree upstream's main commit, though not its follow-up.
VENDOR_PATCH = """\
--- a/lib/widget.c
+++ b/lib/widget.c
@@ -17,6 +17,7 @@
     dispatch_count += 1;
     dispatch_count += 2;
     dispatch_count += 3;
+    int by_cpu;
     return 0;
 }
\x20
"""


def spec(folder, prep="%autosetup -p1", patches="Patch1000: vendor.patch"):
    """A spec file with its sources beside it."""
    tarball(write(folder / "tree"), folder / "widget-1.0.tar.gz")
    (folder / "vendor.patch").write_text(VENDOR_PATCH)
    (folder / "widget.spec").write_text(SPEC.replace("@PREP@", prep).replace("@PATCHES@", patches))
    return folder / "widget.spec"


def source_rpm(spec_file):
    folder = spec_file.parent
    macros = {"_topdir": folder / "top", "_sourcedir": folder, "_srcrpmdir": folder, "dist": ".el9"}
    defines = [f"--define={name} {value}" for name, value in macros.items()]
    subprocess.run(["rpmbuild", "-bs", *defines, spec_file], check=True, capture_output=True)
    return folder / "widget-1.0-7.el9.src.rpm"
