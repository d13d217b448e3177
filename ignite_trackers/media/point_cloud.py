"""Points in space, with optional colours."""

import io
from typing import Any

import numpy as np

from ignite_trackers.core.device import Array, HostCopy, real_array
from ignite_trackers.core.media import Media, computed_once
from ignite_trackers.media.pixels import to_bytes


class PointCloud(Media):
    """One cloud of points, or a batch of them.

    Args:
        data: positions as (N, 3), (B, N, 3), or a list of (N, 3) with any N.
        colors: red, green and blue for each point, in the same shape: floats from 0 to 1 or integers to 255.
            They may also be the last three of six columns in `data`.

    Example:
        >>> points = torch.rand(500, 3)
        >>> logger.log({"cube": PointCloud(points, colors=points)}, step=1)
    """

    kind = "point cloud"
    suffix = "npy"

    def __init__(self, data: Any, colors: Any = None, caption: str | None = None) -> None:
        clouds = _split(data)
        tints: list[Any] = [None] * len(clouds) if colors is None else _split(colors)
        if colors is None and all(cloud.shape[1] == 6 for cloud in clouds):
            tints = [cloud[:, 3:] for cloud in clouds]
            clouds = [cloud[:, :3] for cloud in clouds]
        if any(cloud.shape[1] != 3 or not len(cloud) for cloud in clouds):
            raise ValueError(f"a point cloud has the shape (N, 3), not {[tuple(c.shape) for c in clouds[:3]]}")
        if colors is not None and [tuple(t.shape) for t in tints] != [tuple(c.shape) for c in clouds]:
            raise ValueError("colors must have the same shape as the points")
        self._clouds = [HostCopy(cloud) for cloud in clouds]
        self._colors = [HostCopy(tint) for tint in tints if tint is not None]
        super().__init__(sum(copy.nbytes for copy in self._clouds + self._colors), caption)

    def encode(self) -> bytes:
        file = io.BytesIO()
        np.save(file, self.points)
        return file.getvalue()

    def warning(self) -> str | None:
        finite = all(np.isfinite(cloud.read()).all() for cloud in self._clouds)
        return None if finite else "points with NaN or infinity were left out"

    @computed_once
    def points(self) -> Array:
        """float32 of shape (B, N, 3), or (B, N, 6) with colours to 255. A smaller cloud repeats its last point."""
        clouds = [cloud.read().astype(np.float32) for cloud in self._clouds]
        for index, colors in enumerate(self._colors):
            tint = colors.read()
            # Colours that share an array with float positions are often meant to run to 255.
            clouds[index] = np.hstack([clouds[index], to_bytes(tint, (0, 255) if np.nanmax(tint) > 2 else None)])
        clouds = [cloud[np.isfinite(cloud).all(1)] for cloud in clouds]
        if not all(map(len, clouds)):
            raise ValueError("a cloud has no finite point")
        most = max(map(len, clouds))
        return np.stack([np.pad(cloud, [(0, most - len(cloud)), (0, 0)], mode="edge") for cloud in clouds])


def _split(data: Any) -> list[Any]:
    if isinstance(data, (list, tuple)) and data and getattr(data[0], "ndim", 0) == 2:
        clouds = [real_array(cloud) for cloud in data]
    else:
        array = real_array(data)
        clouds = list(array) if array.ndim == 3 else [array]
    if not clouds or any(cloud.ndim != 2 for cloud in clouds):
        raise ValueError("a point cloud has the shape (N, 3), and a batch of them (B, N, 3)")
    return clouds
