"""Read and write git's on-disk formats, without running git or any repository code."""
