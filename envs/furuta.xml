<!-- A desktop rotary pendulum: a motor turns the arm, and the pole swings freely from its tip. -->
<mujoco model="furuta">
  <option timestep="0.005" integrator="implicitfast"/>
  <default><geom type="capsule" contype="0" conaffinity="0"/></default>
  <worldbody>
    <light pos="0.3 -0.3 1"/>
    <camera name="front" pos="0.55 0 0.25" xyaxes="0 1 0 -0.2 0 1"/>
    <geom type="box" size="0.05 0.05 0.07" pos="0 0 0.07" rgba="0.3 0.3 0.3 1"/>
    <body name="arm" pos="0 0 0.15">
      <joint name="arm" axis="0 0 1" damping="0.0005"/>
      <geom fromto="0 0 0 0.085 0 0" size="0.004" mass="0.095"/>
      <body name="pole" pos="0.085 0 0">
        <joint name="pole" axis="1 0 0" damping="0.00001"/>
        <geom fromto="0 0 0 0 0 -0.129" size="0.005" mass="0.024" rgba="0.8 0.2 0.2 1"/>
      </body>
    </body>
  </worldbody>
  <actuator><motor joint="arm" gear="0.02" ctrlrange="-1 1"/></actuator>
</mujoco>
