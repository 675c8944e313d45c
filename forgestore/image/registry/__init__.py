"""A push-only OCI registry client: references, authentication, blobs and manifests."""
