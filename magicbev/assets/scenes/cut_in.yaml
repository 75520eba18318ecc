# For `magicbev drive`: a slower car moves over from the outer lane.
prompt: day, suburb
map: straight
duration: 9
ego:
  waypoints: [[2, 18, 0], [3, 25, 0], [6, 38, 0], [9, 51, 0]]
boxes:
  - {label: car, center: [22, -3.5], waypoints: [[1, 26.5, -3.5], [3.5, 38, 0], [9, 63, 0], [14, 86, 0]]}
  - {label: bus, center: [70, 3.5], velocity: [-8, 0]}
