# For `magicbev drive`: the car ahead stops hard, and then goes on.
prompt: dusk, downtown
map: straight
duration: 11
ego:
  waypoints: [[2, 18, 0], [4, 31, 0], [6, 34, 0], [7.5, 34.5, 0], [11, 47, 0]]
boxes:
  - {label: car, center: [22, 0], waypoints: [[1.5, 35.5, 0], [3.2, 43, 0], [6, 43, 0], [9, 52, 0], [17, 110, 0]]}
  - {label: truck, center: [-15, -3.5], velocity: 9}
