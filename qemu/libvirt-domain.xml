<!--
  A libvirt domain on the backend. For a domain of your own, copy <memoryBacking> and <interface>.
  The socket is that of the systemd unit vhost-user-tap@tap0.socket.
-->
<domain type='kvm'>
  <name>vhost-user-tap-example</name>
  <memory unit='MiB'>384</memory>
  <memoryBacking>
    <source type='memfd'/>
    <access mode='shared'/>
  </memoryBacking>
  <os>
    <type arch='x86_64'>hvm</type>
  </os>
  <devices>
    <interface type='vhostuser'>
      <mac address='52:54:00:00:00:02'/>
      <source type='unix' path='/run/vhost-user-tap/tap0.sock' mode='client'>
        <reconnect enabled='yes' timeout='1'/>
      </source>
      <model type='virtio'/>
    </interface>
  </devices>
</domain>
