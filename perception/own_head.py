"""Your own model as a head. This one has no weights: it finds traffic cones by their colour.

cd perception && magicbev score sim:8 --out ../out/cones --head own_head:ConeFinder
"""

import cv2
import numpy as np

from magicbev import Boxes
from magicbev.heads import Head
from magicbev.scene import Prediction


class ConeFinder(Head):
    def predict(self, observations, states=None):
        return [self.find(observation) for observation in observations], [None] * len(observations)

    def find(self, observation):
        cameras, boxes, scores = observation.cameras, [], []
        for image, intrinsics, pose in zip(
            observation.images, cameras.intrinsics, cameras.ego_from_camera, strict=True
        ):
            orange = cv2.inRange(np.array(image.convert("HSV")), (12, 170, 110), (21, 255, 255))
            orange = cv2.morphologyEx(orange, cv2.MORPH_CLOSE, np.ones((9, 1), np.uint8))  # across the white band
            for left, top, width, height, area in cv2.connectedComponentsWithStats(orange)[2][1:]:
                # The blob's lowest point stands on the ground.
                ray = pose[:3, :3] @ np.linalg.solve(intrinsics, [left + width / 2, top + height, 1])
                if ray[2] < -0.02 and height > width:
                    boxes.append({"label": "traffic_cone", "center": (pose[:3, 3] - ray * pose[2, 3] / ray[2])[:2]})
                    scores.append(area / (area + 30))
        return Prediction(Boxes.from_list(boxes), scores)
