# A car overtakes on the right and pulls in ahead, while a bus comes the other way.
#   magicbev generate pipelines/overtaking.yaml --video --out out/overtaking
prompt: Dusk, suburb
duration: 4
ego: {velocity: 6}
boxes:
  - {label: car, center: [-7, -3.5], waypoints: [[2, 18, -3.5], [4, 40, 0]]}  # seconds, x, y
  - {label: truck, center: [34, 0], velocity: 6}
  - {label: bus, center: [48, 3.5], velocity: [-7, 0]}
  - {label: pedestrian, center: [22, -8.5], velocity: [1.3, 0]}
