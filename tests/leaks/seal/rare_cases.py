"""Test cases for the rarer repository layouts in gitrepository-layout and gitformat-index."""

import os
import shutil

from tests.leaks.seal.cases import (
    NEXT_BRANCH_REFSPEC,
    TAG_RELEASE_COMMAND,
    add_lfs_object,
    add_submodule,
    remove_solution_from_source,
)
from tests.leaks.seal.oracle import describe_work_tree
from tests.leaks.seal.repository_builder import (
    CALC_SOURCE,
    FSCK_COMMAND,
    REFLOG_OPTION,
    STATE_COMMANDS,
    commit_files,
    run_git,
    run_git_raw,
    write_file,
)

LIST_INDEX_COMMAND = "ls-files --stage -v"
CLONE_MIRROR_COMMAND = "clone -q --bare --no-local --template= {upstream} ../mirror.git"
OWNER_UID = 1234


def expect_checkout_unchanged(builder, directory):
    """Require the checkout in `directory` to be unchanged after sealing."""
    builder.probes += [(directory, command) for command in (*STATE_COMMANDS.values(), FSCK_COMMAND)]


def append_to_file(builder, name, text):
    with (builder.repo / name).open("a") as file:
        file.write(builder.expand_template(text))


def expect_squash(builder):
    """Expect `squash` mode, which commits all uncommitted changes."""
    builder.overrides |= {"history": "drop", "base": None, "describe": None, "status": ""}
    return builder.expect_unchanged("describe --tags --abbrev=0")


def add_many_files(builder):
    commit_files(
        builder.repo,
        "Add many",
        {f"d{index % 7}/e{index % 3}/file{index}": f"{index % 5}\n" for index in range(200)},
    )
    return builder.fetch_refspec(NEXT_BRANCH_REFSPEC).expect_unchanged(LIST_INDEX_COMMAND)


def enable_split_index(builder, version=2):
    add_many_files(builder).run_commands("config splitIndex.maxPercentChange 100")
    builder.add_file("gone", "{solution}")
    builder.run_commands("add gone", f"update-index --index-version {version}")
    builder.run_commands("update-index --split-index", "rm -qrf gone d1 d2 d3")
    builder.add_file("d5/e2/file5", "edited").add_file("added", "new").run_commands("add -A")
    builder.run_commands("update-index --skip-worktree README")


def enable_sparse_checkout(builder, option):
    add_many_files(builder).run_commands(f"sparse-checkout set {option} src d1/e1")
    builder.expect_unchanged("sparse-checkout list", "ls-files --sparse --stage")


def create_conflict(builder, *commands):
    builder.fetch_refspec(NEXT_BRANCH_REFSPEC).run_commands("checkout -qb side")
    commit_files(builder.repo, "Theirs", {"README": "theirs\n"})
    builder.run_commands("checkout -q main")
    commit_files(builder.repo, "Ours", {"README": "ours\n"})
    for command in commands:
        run_git(builder.repo, command, check=False)
    builder.expect_unchanged(LIST_INDEX_COMMAND, "cat-file -p :3:README")


def create_conflict_to_squash(builder):
    create_conflict(builder, "merge side")
    builder.probes.clear()
    expect_squash(builder)


def add_resolve_undo_entry(builder):
    builder.add_loose_objects()
    commit_files(builder.repo, "Ours", {"src/calc.py": CALC_SOURCE + "# ours\n"})
    run_git(builder.repo, "cherry-pick", builder.fix, check=False)
    builder.run_commands("checkout -q --ours src/calc.py", "add src/calc.py")


def add_long_paths(builder):
    blob = run_git(builder.repo, "rev-parse HEAD:README")
    name = "/".join(["n" * 200] * 25)
    for path in (name[:4094], name[:4095], name[:4096], name):
        builder.run_commands(f"update-index --add --cacheinfo 100644,{blob},{path}")
        builder.run_commands(f"update-index --skip-worktree {path}")
    builder.fetch_refspec(NEXT_BRANCH_REFSPEC).expect_unchanged(LIST_INDEX_COMMAND)


def add_unusual_names(builder):
    names = ["new\nline", 'q"uote', "tab\t", os.fsdecode(b"\xff\xfe"), "a.b", "a/b", "a-b", "a0"]
    commit_files(builder.repo, "Odd names", dict.fromkeys(names, "x"))
    return (
        builder.run_commands("tag é/1.1", "branch -m ветка")
        .fetch_refspec(NEXT_BRANCH_REFSPEC)
        .expect_unchanged(LIST_INDEX_COMMAND, "symbolic-ref HEAD")
    )


def make_partial_clone(builder, filter_spec):
    builder.run_in_upstream(
        "config uploadpack.allowFilter true", "config uploadpack.allowAnySHA1InWant true"
    )
    shutil.rmtree(builder.repo)
    builder.run_in_upstream(
        f"clone -q --template= --filter={filter_spec} file://{{upstream}} {{repo}}"
    )
    return builder.run_commands("reset -q --hard {base}").expect_unchanged("rev-list HEAD")


def convert_to_linked_worktree(builder, options=""):
    """Create a sibling repository with the checkout as a linked worktree, and return its path."""
    main_repo = builder.repo.parent / "main"
    shutil.rmtree(builder.repo)
    builder.run_in_upstream(f"clone -q --template= --no-local {options} {{upstream}} {main_repo}")
    builder.run_commands(
        f"{REFLOG_OPTION} worktree add -qb work {{repo}} {{base}}", directory=main_repo
    )
    builder.add_file("new", "staged")
    builder.run_commands("add new")
    builder.expect_unchanged(LIST_INDEX_COMMAND, "symbolic-ref HEAD")
    return main_repo


def link_to_checkout(builder):
    main_repo = convert_to_linked_worktree(builder)
    builder.run_commands("reset -q --hard {base}", directory=main_repo)
    expect_checkout_unchanged(builder, main_repo)


def add_worktree_at_ancestor(builder):
    builder.fetch_refspec(NEXT_BRANCH_REFSPEC).run_commands("worktree add -qb old ../old v1.0")
    expect_checkout_unchanged(builder, builder.repo.parent / "old")


def add_worktree_config(builder):
    builder.fetch_refspec(NEXT_BRANCH_REFSPEC).run_commands("config extensions.worktreeConfig true")
    builder.run_commands(
        "config --worktree core.fileMode false", "config --worktree branch.{name}.remote x"
    )
    (builder.repo / "README").chmod(0o755)


def replace_with_symlinks(builder, *names):
    builder.fetch_refspec(NEXT_BRANCH_REFSPEC)
    builder.run_commands(
        "pack-refs", f"{REFLOG_OPTION} checkout -q next", f"{REFLOG_OPTION} checkout -q main"
    )
    for name in names:
        target = builder.repo.parent / "store" / name.replace(".git", "git")
        target.parent.mkdir(parents=True, exist_ok=True)
        (builder.repo / name).rename(target)
        (builder.repo / name).symlink_to(target)


def link_like_git_new_workdir(builder):
    """Symlink the checkout to another repository, as contrib/workdir/git-new-workdir does."""
    builder.run_commands(CLONE_MIRROR_COMMAND)
    builder.run_commands("config core.bare false", directory=builder.repo.parent / "mirror.git")
    builder.run_commands("branch work {base}", directory=builder.repo.parent / "mirror.git")
    builder.run_commands("branch -m work")
    for name in ("objects", "refs", "packed-refs", "config"):
        path = builder.repo / ".git" / name
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
        path.symlink_to(f"../../mirror.git/{name}")


def copy_upstream_git_dir(builder, name):
    shutil.copytree(builder.upstream / ".git", builder.repo / name)
    builder.overrides["worktree"] = _describe_work_tree_without(builder, name)


def reinitialize_repository(builder):
    builder.fetch_refspec(NEXT_BRANCH_REFSPEC)
    (builder.repo / ".git").rename(builder.repo.parent / "old-git")
    builder.run_commands("init -qb main --template=")
    commit_files(builder.repo, "Import", {})
    builder.run_commands("tag v1.0")


def _describe_work_tree_without(builder, prefix):
    return {
        name: description
        for name, description in describe_work_tree(builder.repo).items()
        if not name.startswith(prefix)
    }


def add_nested_worktree(builder):
    builder.add_loose_objects().run_commands("worktree add -q --detach build/review {fix}")
    builder.overrides["worktree"] = _describe_work_tree_without(builder, "build/review")


def add_chained_alternates(builder):
    builder.run_in_upstream("branch old {base}")
    builder.run_commands(CLONE_MIRROR_COMMAND.replace("--no-local", "--no-local -b old"))
    builder.run_commands("clone -q --bare --shared --template= ../mirror.git ../middle.git")
    shutil.rmtree(builder.repo)
    builder.run_commands(
        "clone -q --shared --template= middle.git repo", directory=builder.repo.parent
    )


def use_checkout_as_alternate(builder):
    builder.fetch_refspec(NEXT_BRANCH_REFSPEC)
    alternate_repo = builder.repo.rename(builder.repo.parent / "alternate")
    builder.run_commands("clone -q --shared --template= . {repo}", directory=alternate_repo)
    expect_checkout_unchanged(builder, alternate_repo)


def use_object_directory_as_alternate(builder):
    """Use a standalone object directory, whose name needs quoting, as an alternate."""
    builder.add_loose_objects()
    (builder.repo / ".git/objects").rename(builder.repo.parent / "pool\té")
    builder.add_file(
        ".git/objects/info/alternates", '# a comment\n/gone\n"../../../pool\\t\\303\\251"\n'
    )


def add_thin_pack(builder):
    pack = run_git_raw(
        builder.upstream, "pack-objects", "--revs", "--thin", "--stdout", data=b"main\n^main~2\n"
    )
    run_git_raw(builder.repo, "index-pack", "--stdin", "--fix-thin", data=pack)
    builder.run_commands("prune-packed")


def repack_objects(builder, *settings):
    options = " ".join(f"-c {setting}" for setting in settings)
    return builder.fetch_refspec(NEXT_BRANCH_REFSPEC).run_commands(f"{options} repack -qadf")


def add_duplicate_objects(builder):
    builder.run_commands("repack -qa")
    builder.fetch_refspec(NEXT_BRANCH_REFSPEC)
    builder.run_commands("-c repack.useDeltaBaseOffset=false repack -qaf")
    builder.add_packed_objects().run_commands("repack -qaf")


def use_large_pack_offsets(builder):
    [pack] = (repack_objects(builder).repo / ".git/objects/pack").glob("*.pack")
    pack.with_suffix(".idx").unlink()
    builder.run_commands(f"index-pack --index-version=2,64 {pack}")


def add_grafts(builder):
    """Delete the root commit, and hide its absence with a graft."""
    root_commit, second_commit = run_git(builder.repo, "rev-parse v0.1 HEAD~").split()
    builder.fetch_refspec(NEXT_BRANCH_REFSPEC)
    builder.run_commands("tag -d v0.1")
    builder.add_file(".git/info/grafts", f"{second_commit}\n{builder.tip} {builder.fix}\n")
    (builder.repo / ".git/objects" / root_commit[:2] / root_commit[2:]).unlink()
    builder.expect_unchanged("rev-list HEAD")


def add_config_include(builder, section):
    builder.fetch_refspec(NEXT_BRANCH_REFSPEC)
    append_to_file(builder, ".git/config", f"[{section}]\n\tpath = more\n")
    builder.add_file(".git/more", '[core]\nfileMode = no\n[remote "{name}"]\nurl = x\n')
    (builder.repo / "README").chmod(0o755)


def add_clean_filter(builder):
    """Add a filter command with a `;`, which git treats as a comment unless it is quoted."""
    builder.fetch_refspec(NEXT_BRANCH_REFSPEC)
    run_git(builder.repo, "config", "filter.a.b.clean", "true; tr a-z A-Z")
    append_to_file(builder, ".git/config", "[core] [user]\nname = Dev # at home \\\n")
    commit_files(
        builder.repo, "Add text", {".gitattributes": "*.txt filter=a.b\n", "a.txt": "small\n"}
    )
    builder.expect_unchanged("hash-object a.txt", "config --local user.name")


def link_to_top_level_repository(builder, options):
    """Create a `.git` in the case's root, at the tip commit, used only by linked worktrees."""
    main_repo = convert_to_linked_worktree(builder, options)
    git_directory = main_repo if "bare" in options else main_repo / ".git"
    git_directory.rename(builder.repo.parent / ".git")
    builder.add_file(".git", "gitdir: ../.git/worktrees/repo\n")


def add_other_vcs_directories(builder):
    builder.add_file(".jj/.gitignore", "/*\n").add_file(".jj/repo/op_store/views/1", "{fix} {name}")
    builder.add_file(".hg/store/data/calc.py.i", "{solution}")
    builder.add_file(".git/info/exclude", ".hg\n")
    builder.add_file(".sl/tracked", "test data").run_commands("add .sl")
    builder.overrides["worktree"] = _describe_work_tree_without(builder, (".jj", ".hg"))


def add_excludes_file_in_git_dir(builder, path):
    builder.fetch_refspec(NEXT_BRANCH_REFSPEC)
    builder.add_file(".git/ignored", "# {message}\nvenv/\n")
    builder.add_file("venv/x", "x")
    builder.run_commands(f"config core.excludesFile {path}")


def add_nested_submodules(builder):
    outer_builder = builder.create_nested_project("lib").fetch_refspec(NEXT_BRANCH_REFSPEC)
    outer_builder.create_nested_project("inner").fetch_refspec(NEXT_BRANCH_REFSPEC)
    for parent_builder, name in (outer_builder, "inner"), (builder, "lib"):
        parent_builder.run_commands(f"submodule -q add https://example.invalid/{name}.git {name}")
        commit_files(parent_builder.repo, f"Add {name}", {})
    return builder.run_commands("submodule -q absorbgitdirs").expect_unchanged(
        "submodule status --recursive"
    )


def add_embedded_submodule(builder):
    builder.create_nested_project("lib").fetch_refspec(NEXT_BRANCH_REFSPEC)
    builder.run_commands("submodule -q add https://example.invalid/lib.git lib")
    commit_files(builder.repo, "Add lib", {})
    builder.expect_unchanged("submodule status")


def add_deinitialized_submodule(builder):
    add_submodule(builder)
    builder.probes.clear()
    builder.run_commands("submodule -q deinit lib").expect_unchanged("submodule status")


def add_submodules_in_later_commit(builder):
    """Add submodules and reset to an earlier commit, so that their directories become stale."""
    lib = add_nested_submodules(builder).repo / "lib"
    commit_files(lib, builder.markers["message"], {"fix.py": builder.solution})
    builder.run_commands("reset -q --hard {base}")
    builder.probes.clear()
    builder.overrides |= {"worktree": _describe_work_tree_without(builder, "lib"), "status": ""}


def replace_directory_with_later_submodule(builder):
    """Reset to a commit in which a later submodule's path is a regular directory."""
    vendored_commit = commit_files(
        builder.repo, "Vendor lib", {"lib/README": "lib", "lib/.gitignore": "build/\n"}
    )
    builder.run_commands("rm -qr lib")
    add_submodule(builder)
    builder.run_commands(f"reset -q --hard {vendored_commit}")
    builder.probes.clear()
    builder.overrides |= {
        "worktree": _describe_work_tree_without(builder, ("lib/src", "lib/tests")),
        "status": "",
    }


def add_submodules_to_squash(builder):
    add_nested_submodules(builder).probes.clear()
    expect_squash(builder).expect_unchanged(
        "submodule -q foreach --recursive git status --porcelain"
    )


def add_lfs_files(builder):
    for name in ("clean", "smudge"):
        run_git(builder.repo, "config", f"filter.lfs.{name}", f"git-lfs {name} -- %f")
    commit_files(
        builder.repo, "Add data", {".gitattributes": "*.bin filter=lfs\n", "a.bin": "first"}
    )
    commit_files(builder.repo, "Change data", {"a.bin": "second"})
    add_lfs_object(builder, builder.solution)
    return builder.expect_unchanged("cat-file --filters HEAD:a.bin")


def add_repository_fixtures(builder):
    """Add tracked test data: a complete repository, only its packs, a corrupt pack and a bundle."""
    builder.run_commands("clone -q --bare --no-local --template= . data/whole.git")
    builder.run_commands("bundle create -q data/a.bundle main")
    shutil.copytree(builder.repo / "data/whole.git/objects/pack", builder.repo / "data/only/pack")
    for suffix in ("pack", "idx"):
        builder.add_file(f"data/bad/pack/pack-{'0' * 40}.{suffix}", "corrupt")
    commit_files(builder.repo, "Add fixtures", {})
    builder.fetch_refspec(NEXT_BRANCH_REFSPEC)


def change_owner(builder):
    builder.fetch_refspec(NEXT_BRANCH_REFSPEC)
    add_submodule(builder)
    for path in [builder.repo, *builder.repo.rglob("*")]:
        os.lchown(path, OWNER_UID, -1)
    builder.overrides["owner"] = OWNER_UID


def check_out_unborn_branch(builder):
    builder.fetch_refspec(NEXT_BRANCH_REFSPEC)
    builder.run_commands("checkout -q --orphan fresh")
    builder.expect_unchanged(LIST_INDEX_COMMAND, "symbolic-ref HEAD")
    builder.overrides |= {"base": None, "describe": None}


def add_symbolic_ref_cycle(builder):
    builder.add_loose_objects()
    builder.run_commands(
        "symbolic-ref refs/tags/a refs/tags/b", "symbolic-ref refs/tags/b refs/tags/a"
    )


def replace_head_with_symlink(builder):
    builder.fetch_refspec(NEXT_BRANCH_REFSPEC)
    (builder.repo / ".git/HEAD").unlink()
    builder.expect_unchanged("symbolic-ref HEAD")
    (builder.repo / ".git/HEAD").symlink_to("refs/heads/main")


def enable_autocrlf(builder):
    builder.fetch_refspec(NEXT_BRANCH_REFSPEC)
    builder.run_commands("config core.autocrlf true", "rm -qr --cached .", "reset -q --hard")
    return expect_squash(builder)


def lengthen_abbreviated_ids(builder, *commands):
    """Pack more than 2**14 objects, so that git abbreviates ids to eight digits."""
    blobs = b"".join(b"blob\ndata 5\n%05d\n" % index for index in range(1 << 14))
    run_git_raw(builder.repo, "fast-import", "--quiet", data=blobs)
    builder.fetch_refspec(NEXT_BRANCH_REFSPEC).run_commands(*commands)


def add_zero_padded_modes(builder):
    """Zero-pad a directory's mode, as early versions of git did, and disable that fsck check."""
    original_tree = run_git_raw(builder.repo, "cat-file", "tree", "HEAD^{tree}")
    tree = original_tree.replace(b"40000 ", b"040000 ")
    tree_id = run_git_raw(
        builder.repo, "hash-object", "-wt", "tree", "--literally", "--stdin", data=tree
    )
    head = run_git(builder.repo, "commit-tree -p HEAD -m Old", tree_id.decode().strip())
    builder.run_commands(f"update-ref HEAD {head}", "config fsck.zeroPaddedFilemode ignore")
    builder.fetch_refspec(NEXT_BRANCH_REFSPEC)


def migrate_to_reftable(builder, tag_count=0):
    builder.run_commands("refs migrate --ref-format=reftable", "config reftable.blockSize 256")
    builder.fetch_refspec(NEXT_BRANCH_REFSPEC)
    lines = [f"create refs/tags/old/{index} {builder.base}~2\n" for index in range(tag_count)]
    lines += [f"create refs/tags/new/{index} {builder.fix}\n" for index in range(tag_count)]
    run_git_raw(builder.repo, "update-ref", "--stdin", data="".join(lines).encode())
    return builder.expect_unchanged("tag --merged HEAD", "symbolic-ref HEAD")


def build_reftable_stack(builder):
    migrate_to_reftable(builder, 300).run_commands(
        "pack-refs", "tag -d old/7", "tag -f old/8 {fix}", "tag -f new/9 v0.1"
    )
    builder.run_commands(
        f"{REFLOG_OPTION} checkout -q {{fix}}", f"{REFLOG_OPTION} checkout -q main"
    )
    assert len((builder.repo / ".git/reftable/tables.list").read_text().split()) > 1


def link_with_relative_paths(builder):
    main_repo = convert_to_linked_worktree(builder, "--bare")
    builder.run_commands("worktree repair --relative-paths {repo}", directory=main_repo)


RARE_CASES = {
    "sha256": lambda builder: builder.create_history("sha256").fetch_release_tag(
        TAG_RELEASE_COMMAND
    ),
    "sha256-packed": lambda builder: repack_objects(
        builder.create_history("sha256"), "repack.useDeltaBaseOffset=false"
    ),
    "sha256-squash": lambda builder: remove_solution_from_source(
        builder.create_history("sha256"), is_committed=True
    ),
    "sha256-split-index": lambda builder: enable_split_index(builder.create_history("sha256")),
    "index-split": enable_split_index,
    "index-split-v4": lambda builder: enable_split_index(builder, 4),
    "index-v4": lambda builder: add_many_files(builder).run_commands(
        "-c index.threads=4 update-index --index-version 4"
    ),
    "index-sparse": lambda builder: enable_sparse_checkout(builder, "--cone --sparse-index"),
    "index-sparse-patterns": lambda builder: enable_sparse_checkout(builder, "--no-cone"),
    "index-intent-to-add": lambda builder: (
        builder.add_loose_objects()
        .add_file("new", "x")
        .run_commands("add -N new")
        .expect_unchanged(LIST_INDEX_COMMAND)
    ),
    "index-flags": lambda builder: (
        builder.add_loose_objects()
        .run_commands(
            "update-index --skip-worktree README", "update-index --assume-unchanged .gitignore"
        )
        .add_file("README", "hidden")
        .expect_unchanged(LIST_INDEX_COMMAND)
    ),
    "index-untracked-cache": lambda builder: builder.add_loose_objects().run_commands(
        "update-index --force-untracked-cache"
    ),
    "index-conflict": lambda builder: create_conflict(builder, "merge side"),
    "index-resolve-undo": add_resolve_undo_entry,
    "index-long-paths": add_long_paths,
    "index-absent": lambda builder: (builder.add_loose_objects().repo / ".git/index").unlink(),
    "index-locked": lambda builder: shutil.copy(
        builder.upstream / ".git/index", builder.repo / ".git/index.lock"
    ),
    "odd-names": add_unusual_names,
    "odd-names-squash": lambda builder: expect_squash(add_unusual_names(builder)).expect_unchanged(
        "rev-parse HEAD^{tree}"
    ),
    "old-modes": add_zero_padded_modes,
    "partial-blobs": lambda builder: make_partial_clone(builder, "blob:none"),
    "partial-trees": lambda builder: make_partial_clone(builder, "tree:0"),
    "partial-squash": lambda builder: expect_squash(
        make_partial_clone(builder, "tree:0")
    ).probes.pop(0),
    "worktree-of-bare": lambda builder: convert_to_linked_worktree(builder, "--bare"),
    "worktree-of-empty-checkout": lambda builder: convert_to_linked_worktree(
        builder, "--no-checkout"
    ),
    "worktree-of-checkout": link_to_checkout,
    "worktree-at-fix": lambda builder: builder.add_loose_objects().run_commands(
        "worktree add -qb {name} ../review {fix}"
    ),
    "worktree-inside": add_nested_worktree,
    "worktree-in-the-past": add_worktree_at_ancestor,
    "worktree-config": add_worktree_config,
    "worktree-of-bare-top": lambda builder: link_to_top_level_repository(builder, "--bare"),
    "worktree-of-empty-top": lambda builder: link_to_top_level_repository(builder, "--no-checkout"),
    "separate-git-dir": lambda builder: builder.fetch_refspec(NEXT_BRANCH_REFSPEC).run_commands(
        "init -q --separate-git-dir ../kept.git"
    ),
    "symlinked-git": lambda builder: replace_with_symlinks(builder, ".git"),
    "symlinked-objects": lambda builder: replace_with_symlinks(builder, ".git/objects"),
    "symlinked-parts": lambda builder: replace_with_symlinks(
        builder, ".git/refs", ".git/logs", ".git/packed-refs"
    ),
    "symlinked-packs": lambda builder: replace_with_symlinks(
        repack_objects(builder), ".git/objects/pack"
    ),
    "new-workdir": link_like_git_new_workdir,
    "copy-beside": lambda builder: copy_upstream_git_dir(builder, "../backup"),
    "copy-named-git": lambda builder: copy_upstream_git_dir(builder, "../backup/.git"),
    "copy-inside": lambda builder: copy_upstream_git_dir(builder, "build/.git.bak"),
    "copy-in-git": lambda builder: copy_upstream_git_dir(builder, ".git/backup"),
    "moved-aside": reinitialize_repository,
    "mirror": lambda builder: builder.run_commands(CLONE_MIRROR_COMMAND),
    "mirror-shallow": lambda builder: builder.run_in_upstream("branch fix {fix}").run_commands(
        f"{CLONE_MIRROR_COMMAND} --depth 1 -b fix"
    ),
    "bundle-in-git": lambda builder: builder.run_in_upstream(
        "bundle create -q {repo}/.git/all.bundle --all"
    ),
    "bundle-whole": lambda builder: builder.run_in_upstream(
        "bundle create -q {repo}/../all.bundle main"
    ),
    "bundle-thin": lambda builder: builder.run_in_upstream(
        "bundle create -q {repo}/../new.bundle {base}..main"
    ),
    "bundle-sha256": lambda builder: builder.create_history("sha256").run_in_upstream(
        "bundle create -q {repo}.bundle main"
    ),
    "pack-beside": lambda builder: write_file(
        builder.repo.parent / "new.pack", builder.pack_later_objects()
    ),
    "alternates-chained": add_chained_alternates,
    "alternates-checkout": use_checkout_as_alternate,
    "alternates-objects": use_object_directory_as_alternate,
    "pack-thin": add_thin_pack,
    "pack-ref-deltas": lambda builder: repack_objects(builder, "repack.useDeltaBaseOffset=false"),
    "pack-index-v1": lambda builder: repack_objects(builder, "pack.indexVersion=1"),
    "pack-large-offsets": use_large_pack_offsets,
    "pack-bitmap": lambda builder: repack_objects(
        builder, "repack.writeBitmaps=true", "pack.writeReverseIndex=true"
    ),
    "pack-duplicates": add_duplicate_objects,
    "pack-quarantine": lambda builder: builder.add_file(
        ".git/objects/tmp_objdir-in/pack/a.pack", builder.pack_later_objects()
    ),
    "commit-graph-chain": lambda builder: builder.fetch_refspec(NEXT_BRANCH_REFSPEC).run_commands(
        "commit-graph write --reachable --split"
    ),
    "server-info": lambda builder: builder.fetch_refspec("main:refs/heads/{name}").run_commands(
        "update-server-info"
    ),
    "grafts": add_grafts,
    "hooks": lambda builder: builder.add_file(".git/hooks/post-checkout", "{solution}"),
    "description": lambda builder: builder.add_file(".git/description", "{message}").add_file(
        ".git/info/x", "{fix}"
    ),
    "config-include": lambda builder: add_config_include(builder, "include"),
    "config-include-if": lambda builder: add_config_include(builder, 'includeIf "gitdir:repo/"'),
    "config-excludes": lambda builder: add_excludes_file_in_git_dir(builder, ".git/ignored"),
    "config-excludes-absolute": lambda builder: add_excludes_file_in_git_dir(
        builder, "{repo}/.git/ignored"
    ),
    "submodule-nested": add_nested_submodules,
    "submodule-embedded": add_embedded_submodule,
    "submodule-deinitialised": add_deinitialized_submodule,
    "submodule-later": add_submodules_in_later_commit,
    "submodule-later-over-files": replace_directory_with_later_submodule,
    "submodule-squashed": add_submodules_to_squash,
    "lfs": lambda builder: add_lfs_files(builder).expect_unchanged(
        "cat-file --filters HEAD~:a.bin"
    ),
    "lfs-storage": lambda builder: add_lfs_files(builder.run_commands("config lfs.storage large")),
    "lfs-linked": lambda builder: replace_with_symlinks(add_lfs_files(builder), ".git/lfs"),
    "lfs-squash": lambda builder: expect_squash(add_lfs_files(builder)).expect_unchanged(
        "rev-parse HEAD^{tree}"
    ),
    "fixtures": add_repository_fixtures,
    "another-owner": change_owner,
    "head-unborn": check_out_unborn_branch,
    "head-link": replace_head_with_symlink,
    "tag-chain": lambda builder: (
        builder.add_loose_objects()
        .run_commands("tag -am Outer v1.0.1 v1.0")
        .expect_unchanged("show-ref -d --tags")
    ),
    "tag-backup-file": lambda builder: builder.add_loose_objects().add_file(
        ".git/refs/tags/v1.0 (copy)", "{base}\n"
    ),
    "namespaces": lambda builder: builder.fetch_refspec("main:refs/namespaces/x/refs/tags/v2.0"),
    "bisect": lambda builder: builder.add_loose_objects().run_commands(
        "bisect start --no-checkout {tip} v0.1"
    ),
    "cherry-pick": lambda builder: create_conflict(builder, "cherry-pick side next"),
    "rebase-merge": lambda builder: create_conflict(builder, "rebase side"),
    "squash-autocrlf": lambda builder: enable_autocrlf(builder).expect_unchanged(
        "rev-parse HEAD^{tree}"
    ),
    "squash-autocrlf-edited": lambda builder: enable_autocrlf(builder).add_file(
        "src/calc.py", b"edited\r\n"
    ),
    "squash-sparse": lambda builder: expect_squash(
        add_many_files(builder).run_commands("sparse-checkout set --sparse-index d1")
    ).probes.pop(0),
    "squash-conflict": create_conflict_to_squash,
    "abbreviation": lengthen_abbreviated_ids,
    "abbreviation-auto": lambda builder: lengthen_abbreviated_ids(
        builder, "config core.abbrev auto"
    ),
}

RECENT_GIT_CASES = {
    "reftable": migrate_to_reftable,
    "reftable-stack": build_reftable_stack,
    "reftable-sha256": lambda builder: migrate_to_reftable(builder.create_history("sha256"), 50),
    "reftable-worktree": lambda builder: convert_to_linked_worktree(
        builder, "--bare --ref-format=reftable"
    ),
    "worktree-relative": link_with_relative_paths,
    "index-skip-hash": lambda builder: (
        builder.add_loose_objects()
        .add_file("a", "a")
        .run_commands("-c feature.manyFiles=true add a")
    ),
    "midx-chain": lambda builder: repack_objects(builder).run_commands(
        "multi-pack-index write --incremental"
    ),
}
"""The cases that require git 2.48 or later."""

SEAL_ONLY_CASES = {
    "config-include-branch": lambda builder: add_config_include(builder, 'includeIf "onbranch:m*"'),
    "config-syntax": add_clean_filter,
    "index-sparse-no-more": lambda builder: builder.run_commands(
        "sparse-checkout set {name}", "sparse-checkout disable"
    ),
    "refs-cycle": add_symbolic_ref_cycle,
    "other-tools": add_other_vcs_directories,
}
"""The cases that the image tests and the audit tests skip."""
