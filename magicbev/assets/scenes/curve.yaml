# The road bends left from 5 m ahead, with a radius of 50 m.
prompt: Dusk, park
map: curve
boxes:
  - {label: car, center: [17.0, 1.4], yaw_deg: 13}
  - {label: truck, center: [33.0, 4.1], yaw_deg: 30}
  - {label: car, center: [27.0, 10.8], yaw_deg: -153}
  - {label: motorcycle, center: [8.0, 3.6], yaw_deg: 184}
  - {label: bicycle, center: [5.5, -4.0], size: [1.7, 0.6, 1.6]}
  - {label: car, center: [-13.0, -3.5]}
  - {label: trailer, center: [-9.0, 7.0], size: [10.5, 2.6, 3.7], yaw_deg: 180}
