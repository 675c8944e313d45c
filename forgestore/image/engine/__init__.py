"""The Docker engine client. No other package accesses the engine, and only builds pull images."""

from forgestore.image.engine.client import DockerEngine, EngineImage

__all__ = ["DockerEngine", "EngineImage"]
