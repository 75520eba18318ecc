# A scene with its own map and three cameras: magicbev generate pipelines/own_rig.yaml --out out/own-rig
prompt: Day, park
map:
  shapes:  # each layer is a list of outlines; those of the dividers are lines, the others polygons
    drivable_area: [[[-80, -2], [80, -2], [80, 5.5], [-80, 5.5]]]
    walkway:
      - [[-80, -5.5], [80, -5.5], [80, -2], [-80, -2]]
      - [[-80, 5.5], [80, 5.5], [80, 9], [-80, 9]]
    road_divider: [[[-80, 1.75], [80, 1.75]]]
rig:
  - {name: LEFT, position: [1.5, 0.5, 2.0], yaw_deg: 60, pitch_deg: 3, fov_deg: 75}
  - {name: AHEAD, position: [1.7, 0.0, 2.0], yaw_deg: 0, pitch_deg: 3, fov_deg: 75}
  - {name: RIGHT, position: [1.5, -0.5, 2.0], yaw_deg: -60, pitch_deg: 3, fov_deg: 75}
boxes:
  - {label: car, center: [13, 0]}
  - {label: truck, center: [20, 3.6], yaw_deg: 180}
  - {label: pedestrian, center: [6, 7]}
  - {label: traffic_cone, center: [6, -4]}
