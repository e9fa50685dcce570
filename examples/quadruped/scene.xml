<!-- A 5 kg robot with a hip and a knee on each leg. -->
<mujoco>
  <option timestep="0.002"/>
  <default>
    <joint axis="0 1 0" armature="0.01" actuatorfrcrange="-12 12"/>
    <default class="leg">
      <geom type="capsule" size="0.015" fromto="0 0 0 0 0 -0.15" mass="0.15" conaffinity="0"/>
    </default>
  </default>
  <worldbody>
    <light pos="0 0 3" directional="true"/>
    <geom type="plane" size="20 20 0.1"/>
    <body pos="0 0 0.27">
      <freejoint/>
      <geom type="box" size="0.2 0.1 0.03" mass="3.8"/>
      <body pos="0.2 0.12 0"><joint name="front_left_hip"/><geom class="leg"/>
        <body pos="0 0 -0.15"><joint name="front_left_knee"/><geom class="leg"/></body></body>
      <body pos="0.2 -0.12 0"><joint name="front_right_hip"/><geom class="leg"/>
        <body pos="0 0 -0.15"><joint name="front_right_knee"/><geom class="leg"/></body></body>
      <body pos="-0.2 0.12 0"><joint name="rear_left_hip"/><geom class="leg"/>
        <body pos="0 0 -0.15"><joint name="rear_left_knee"/><geom class="leg"/></body></body>
      <body pos="-0.2 -0.12 0"><joint name="rear_right_hip"/><geom class="leg"/>
        <body pos="0 0 -0.15"><joint name="rear_right_knee"/><geom class="leg"/></body></body>
    </body>
  </worldbody>
</mujoco>
