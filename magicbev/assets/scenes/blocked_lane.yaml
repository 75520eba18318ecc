# For `magicbev drive`: a broken-down truck stands on the route. A planner has to stop for it, or find a way round.
prompt: day, rain, suburb
map: straight
duration: 8
ego: {velocity: 8}
boxes:
  - {label: truck, center: [52, 0]}
  - {label: traffic_cone, center: [46, -0.6]}
  - {label: traffic_cone, center: [47, 0.7]}
