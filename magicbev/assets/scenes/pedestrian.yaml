# For `magicbev drive`: someone steps out from behind a parked truck.
prompt: night, downtown
map: straight
duration: 10
ego:
  waypoints: [[2, 16, 0], [4, 27, 0], [6, 28.5, 0], [10, 45, 0]]
boxes:
  - {label: truck, center: [29, -4.2]}
  - {label: pedestrian, center: [36, -4], waypoints: [[1, 36, -4], [3.6, 36, 0], [4.6, 36, 0], [11, 36, 10]]}
