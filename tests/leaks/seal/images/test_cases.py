"""Test sealing the common cases in a tar and in the layers of an image."""

import shutil

import pytest

from forgestore import seal_target
from tests.image.layers import make_directory, make_file, make_layer
from tests.leaks.seal.cases import CASES, build_case, find_leaks, find_regressions, get_seal_mode
from tests.leaks.seal.images.support import (
    BASE_LAYER,
    is_in_git_dir,
    read_headers,
    read_members,
    seal_layers,
    unpack_layers,
)


def split_into_layers(all_members):
    """Return layers with a moved clone, split over two layers, and a file that is later deleted."""
    moved_members = [(info.replace(name=f"old/{info.name}"), data) for info, data in all_members]
    directory_members = [member for member in all_members if member[0].isdir()]
    file_members = [member for member in all_members if not member[0].isdir()]
    return [
        make_layer(*(member for member in moved_members if is_in_git_dir(member[0].name))),
        make_layer(
            make_file(".wh.old"),
            *directory_members,
            *file_members[::2],
            make_file("repo/.git/gone", b"x"),
        ),
        make_layer(*directory_members, *file_members[1::2], make_file("repo/.git/.wh.gone")),
        make_layer(make_directory("opt"), make_file("opt/tool", b"tool")),
    ]


def assert_case_sealed(case, layers, output_directory):
    unpack_layers(layers, output_directory)
    shutil.copy(case / "case.json", output_directory)
    (output_directory / "every-layer").write_bytes(b"".join(layers))
    assert (find_leaks(output_directory), find_regressions(output_directory)) == ([], [])


@pytest.mark.parametrize("name", CASES)
def test_case_is_sealed_in_tar_and_in_layers(tmp_path, name):
    case = build_case(tmp_path / "case", name)
    all_members = read_members(case)
    mode = get_seal_mode(case)

    (tmp_path / "tree.tar").write_bytes(make_layer(*all_members))
    seal_target(tmp_path / "tree.tar", mode=mode, output=tmp_path / "out.tar")
    assert_case_sealed(case, [(tmp_path / "out.tar").read_bytes()], tmp_path / "tar")

    layers_by_form = {"one": [make_layer(*all_members)], "many": split_into_layers(all_members)}
    for layout_name, layers in layers_by_form.items():
        image = seal_layers(tmp_path, [BASE_LAYER, *layers], mode)
        assert_case_sealed(case, image.layers, tmp_path / layout_name)
        assert image.layers[0] == BASE_LAYER
        git_members = [
            member_name
            for layer_data in image.layers[:-1]
            for member_name in read_headers(layer_data)
            if "/.git/" in member_name
        ]
        assert git_members == []
    assert image.layers[-2] == layers[-1]
