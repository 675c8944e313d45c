"""The entry point of the `forgestore` program."""

import gc


def main() -> None:
    # A command creates millions of objects and few cycles. The default threshold costs a tenth of
    # its time, starting with the imports.
    gc.set_threshold(200_000)
    from forgestore_cli.main import forgestore

    try:
        forgestore(prog_name="forgestore")
    finally:
        gc.freeze()  # skip the full collection at interpreter exit


if __name__ == "__main__":
    main()
