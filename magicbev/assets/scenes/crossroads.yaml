# Metres from the ego car's rear axle: x forward, y left. The cross street runs along x = 24.
prompt: Day, park
map: crossroads
boxes:
  - {label: car, center: [11.5, -3.5]}
  - {label: bus, center: [26.0, 12.5], yaw_deg: 90}
  - {label: car, center: [22.2, -3.0], yaw_deg: -90}
  - {label: car, center: [6.0, 7.0], yaw_deg: 180}
  - {label: truck, center: [-8.5, 7.0], yaw_deg: 180}
  - {label: car, center: [-11.0, 0.0]}
  - {label: motorcycle, center: [-6.5, -3.4]}
  - {label: bicycle, center: [13.0, 3.6], size: [1.7, 0.6, 1.6], yaw_deg: 180}
  - {label: pedestrian, center: [7.0, -7.6]}
  - {label: pedestrian, center: [1.5, 10.5], yaw_deg: 180}
  - {label: traffic_cone, center: [0.5, -6.8]}
  - {label: traffic_cone, center: [-1.2, -6.8]}
  - {label: barrier, center: [-3.8, -6.8], yaw_deg: 90}
