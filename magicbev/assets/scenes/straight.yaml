# Road works in the right-hand lane. A centre without z stands on the road, and a box without a size has its class's.
prompt: Night, rain, downtown
map: straight
boxes:
  - {label: car, center: [14.0, 0.0, 0.8], size: [4.5, 1.9, 1.6], yaw: 0.0}
  - {label: car, center: [24.0, 3.5], yaw_deg: 180}
  - {label: bus, center: [2.0, 7.0], yaw_deg: 180}
  - {label: truck, center: [-15.0, 0.0]}
  - {label: traffic_cone, center: [7.0, -4.6]}
  - {label: traffic_cone, center: [9.0, -3.8]}
  - {label: traffic_cone, center: [11.0, -3.0]}
  - {label: barrier, center: [14.0, -3.6]}
  - {label: construction_vehicle, center: [21.0, -3.8]}
  - {label: pedestrian, center: [-2.0, -7.5], yaw_deg: 180}
