"""Applies the edits to a toy driver in the shape of each kind of release, and runs the result."""

import subprocess
from pathlib import Path
from xml.etree import ElementTree

import jinja2
import pytest

STAND_IN = Path(__file__).with_name("stand_in")
RELEASES = (237, 241, 245, 260, 322)
SUCCESS, ERROR, INVALID_REQUEST = 1, 4, 6


def git(tree, *words):
    return subprocess.check_output(["git", "-C", tree, *words], text=True)


@pytest.fixture
def checkout(tmp_path):
    def make(release, newline="\n"):
        tree = tmp_path / "a tree"
        (tree / "vioscsi").mkdir(parents=True)
        for template in STAND_IN.glob("*.j2"):
            text = jinja2.Template(template.read_text()).render(release=release) + "\n"
            encoding = "utf-8-sig" if "vcxproj" in template.name else "utf-8"
            (tree / "vioscsi" / template.stem).write_text(text, encoding, newline=newline)
        git(tree, "init", "--quiet")
        git(tree, "config", "user.name", "Test")
        git(tree, "config", "user.email", "test@example.invalid")
        git(tree, "add", ".")
        git(tree, "commit", "--quiet", "-m", "Start")
        return tree

    return make


def build(tree):
    """Compiles what the project file names. Returns a check of the driver's answers."""
    folder, program = tree / "vioscsi", tree.parent / "driver"
    names = [item.get("Include") for item in ElementTree.parse(folder / "vioscsi.vcxproj").iter()]
    assert sorted(filter(None, names)) == sorted(path.name for path in folder.glob("vioscsi*.[ch]"))
    added = [folder / name for name in names if name and name.endswith(".c") and "_" in name]
    flags = ["-Wall", "-Wextra", "-Werror", "-fsanitize=address,undefined", "-I", folder]
    subprocess.run(
        ["gcc", *flags, "-I", STAND_IN, STAND_IN / "harness.c", *added, "-o", program], check=True
    )

    def expect(settings, answers):
        environment = dict(word.split("=") for word in settings.split())
        output = subprocess.check_output([program], env=environment, text=True).split()
        assert set(answers.split()) <= set(output), settings

    return expect


@pytest.mark.parametrize("release", RELEASES)
def test_the_patched_driver(virtfix, checkout, release):
    tree = checkout(release)
    result = virtfix("apply", "virtio-win", tree)
    assert result.exit_code == 0, result.output
    assert "lower than upstream's" in " ".join(result.stderr.split())
    assert int(git(tree, "rev-list", "--count", "HEAD")) == 1 + {237: 6, 241: 5}.get(release, 4)
    expect = build(tree)

    expect("", "found=1 length=1036288 breaks=254 depth=256")
    expect("seg_max=126", "length=512000")
    expect("max_sectors=512", "length=262144")
    expect("PhysicalBreaks=63", "length=258048")
    expect("AllowLongChains=1 pages=513", "length=2097152 sent=1 in=514")
    expect("ring=64 indirect=0 max_sectors=2", "length=131072 depth=1")
    expect("dump=1 PhysicalBreaks=100 pages=17", "length=65536 carried=17")
    expect("dump=1 ring=16 AllowLongChains=1", "length=53248")
    expect("ring=2", "found=0 logged=1")

    expect("pages=254", f"sent=1 out=1 in=255 carried=254 status={SUCCESS} completions=1")
    expect("pages=254 write=1", "sent=1 out=255 in=1 carried=254")
    expect("pages=1000 run=4", "sent=1 in=251 carried=1000")
    for write in (0, 1):
        expect(f"pages=255 write={write}", f"sent=0 status={INVALID_REQUEST} moved=0 completions=1")
    expect("pages=1000 function=2", "sent=1 carried=0")
    expect("answered=0", f"status={ERROR} moved=0 completions=1 reset=255")


@pytest.mark.parametrize("release", [237, 241])
def test_old_releases_are_cured_of_their_own_faults(virtfix, checkout, release):
    tree = checkout(release)
    before = build(tree)
    before("dump=1 pages=17", "sent=1 carried=1")
    if release == 237:
        before("", "length=2101248 breaks=513")
        before("max_sectors=512", "length=2097152")

    assert virtfix("apply", "virtio-win", tree, "--only", "transfer-length").exit_code == 0
    after = build(tree)
    after("dump=1 pages=17", "length=65536 breaks=17 carried=17")
    after("", "length=2097152 breaks=513")
    if release == 237:
        after("max_sectors=512", "length=262144 breaks=65")


def test_the_response_fix_stands_alone(virtfix, checkout):
    tree = checkout(322)
    build(tree)("answered=0", f"status={SUCCESS}")
    assert virtfix("apply", "virtio-win", tree, "--only", "unwritten-response").exit_code == 0
    build(tree)("answered=0", f"status={ERROR} length=2097152")


def test_the_limits_bring_what_they_need(virtfix, checkout):
    tree = checkout(237)
    assert virtfix("apply", "virtio-win", tree, "--only", "conforming-chains").exit_code == 0
    build(tree)("", "length=1036288")


def test_crlf_stays_crlf_and_a_second_run_changes_nothing(virtfix, checkout):
    tree = checkout(237, "\r\n")
    assert virtfix("apply", "virtio-win", tree).exit_code == 0
    for path in (tree / "vioscsi").iterdir():
        assert b"\n" not in path.read_bytes().replace(b"\r\n", b""), path.name
    ElementTree.parse(tree / "vioscsi/vioscsi.vcxproj.Filters")
    head = git(tree, "rev-parse", "HEAD")
    assert virtfix("apply", "virtio-win", tree).exit_code == 0
    assert git(tree, "rev-parse", "HEAD") == head
    assert git(tree, "status", "--porcelain") == ""


def test_a_driver_of_another_shape_is_left_as_it_is(virtfix, checkout):
    tree = checkout(322)
    source = tree / "vioscsi/vioscsi.c"
    source.write_text(source.read_text().replace("sgMaxElements", "mostElements"))
    git(tree, "commit", "--quiet", "-am", "Rename")
    result = virtfix("apply", "virtio-win", tree)
    assert result.exit_code == 2
    assert "sgMaxElements" in result.stderr
    assert git(tree, "status", "--porcelain") == ""
    assert int(git(tree, "rev-list", "--count", "HEAD")) == 2
