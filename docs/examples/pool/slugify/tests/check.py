from slugify import slugify

assert slugify("  Hello, World! ") == "hello-world"
assert slugify("a--b") == "a-b"
