<mujoco model="quadruped">
  <compiler angle="radian"/>
  <option timestep="0.005" integrator="implicitfast"/>
  <visual><headlight ambient="0.5 0.5 0.5" diffuse="0.4 0.4 0.4"/></visual>

  <default>
    <!-- The robot collides with the floor alone. -->
    <geom type="capsule" contype="0" conaffinity="0" rgba="0.25 0.28 0.33 1"/>
    <joint axis="0 1 0" damping="0.8" armature="0.01"/>
    <position kp="40" forcerange="-25 25"/>
    <default class="hip"><joint axis="1 0 0" range="-0.7 0.7"/><geom type="sphere" size="0.04" mass="0.3"/></default>
    <default class="thigh"><joint range="-0.5 2"/><geom fromto="0 0 0 0 0 -0.17" size="0.018" mass="0.45"/></default>
    <default class="shin"><joint range="-2.6 -0.5"/><geom fromto="0 0 0 0 0 -0.17" size="0.011" mass="0.12"/></default>
    <default class="foot"><geom type="sphere" pos="0 0 -0.17" size="0.02" mass="0.03" contype="1" friction="0.8"/></default>
  </default>

  <asset>
    <texture type="skybox" builtin="gradient" rgb1="0.75 0.85 0.95" rgb2="1 1 1" width="32" height="32"/>
    <texture name="tiles" type="2d" builtin="checker" rgb1="0.9 0.9 0.88" rgb2="0.75 0.77 0.78" width="64" height="64"/>
    <material name="tiles" texture="tiles" texuniform="true" texrepeat="2 2"/>
  </asset>

  <worldbody>
    <light directional="true" pos="0 0 3" dir="0.2 0.3 -1" diffuse="0.3 0.3 0.3"/>
    <geom name="floor" type="plane" size="0 0 1" conaffinity="1" friction="0.8" material="tiles" rgba="1 1 1 1"/>
    <body name="trunk" pos="0 0 0.26">
      <freejoint/>
      <camera name="track" mode="trackcom" pos="0.5 -1 0.4" xyaxes="2 1 0 -0.4 0.8 2.5"/>
      <geom type="box" size="0.19 0.07 0.04" mass="4" contype="1" rgba="0.9 0.5 0.15 1"/>
      <geom type="box" size="0.03 0.04 0.025" pos="0.21 0 0.03" mass="0.2"/>
      <body pos="0.16 -0.07 0" childclass="hip">
        <joint name="FR_hip"/><geom/>
        <body pos="0 -0.06 0" childclass="thigh">
          <joint name="FR_thigh"/><geom/>
          <body pos="0 0 -0.17" childclass="shin">
            <joint name="FR_knee"/><geom/><geom name="FR" class="foot"/>
          </body>
        </body>
      </body>
      <body pos="0.16 0.07 0" childclass="hip">
        <joint name="FL_hip"/><geom/>
        <body pos="0 0.06 0" childclass="thigh">
          <joint name="FL_thigh"/><geom/>
          <body pos="0 0 -0.17" childclass="shin">
            <joint name="FL_knee"/><geom/><geom name="FL" class="foot"/>
          </body>
        </body>
      </body>
      <body pos="-0.16 -0.07 0" childclass="hip">
        <joint name="RR_hip"/><geom/>
        <body pos="0 -0.06 0" childclass="thigh">
          <joint name="RR_thigh"/><geom/>
          <body pos="0 0 -0.17" childclass="shin">
            <joint name="RR_knee"/><geom/><geom name="RR" class="foot"/>
          </body>
        </body>
      </body>
      <body pos="-0.16 0.07 0" childclass="hip">
        <joint name="RL_hip"/><geom/>
        <body pos="0 0.06 0" childclass="thigh">
          <joint name="RL_thigh"/><geom/>
          <body pos="0 0 -0.17" childclass="shin">
            <joint name="RL_knee"/><geom/><geom name="RL" class="foot"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>

  <actuator>
    <position name="FR_hip" joint="FR_hip"/>
    <position name="FR_thigh" joint="FR_thigh"/>
    <position name="FR_knee" joint="FR_knee"/>
    <position name="FL_hip" joint="FL_hip"/>
    <position name="FL_thigh" joint="FL_thigh"/>
    <position name="FL_knee" joint="FL_knee"/>
    <position name="RR_hip" joint="RR_hip"/>
    <position name="RR_thigh" joint="RR_thigh"/>
    <position name="RR_knee" joint="RR_knee"/>
    <position name="RL_hip" joint="RL_hip"/>
    <position name="RL_thigh" joint="RL_thigh"/>
    <position name="RL_knee" joint="RL_knee"/>
  </actuator>

  <keyframe>
    <key name="home" qpos="0 0 0.26 1 0 0 0 0 0.8 -1.6 0 0.8 -1.6 0 0.8 -1.6 0 0.8 -1.6" ctrl="0 0.8 -1.6 0 0.8 -1.6 0 0.8 -1.6 0 0.8 -1.6"/>
  </keyframe>
</mujoco>
