<domain type='kvm'>
  <name>web</name>
  <uuid>0b7f3c0e-6c1d-4a58-9a51-3f1d0c6a7b22</uuid>
  <memoryBacking>
    <source type='memfd'/>
    <access mode='shared'/>
  </memoryBacking>
  <metadata>
    <vut:cards xmlns:vut='urn:vhost-user-tap:cards:1'>
      <vut:card name='web-b8de6908' type='bridge' order='mac source vlan bandwidth port model driver filterref tune mtu address'>
        <source bridge='br0'/>
        <vlan>
          <tag id='7'/>
        </vlan>
        <bandwidth>
          <inbound average='1250' peak='5000' burst='1024'/>
          <outbound average='128'/>
        </bandwidth>
        <port isolated='yes'/>
        <filterref filter='clean-traffic'>
          <parameter name='IP' value='192.0.2.2'/>
          <parameter name='IP' value='192.0.2.3'/>
        </filterref>
        <tune>
          <sndbuf>262144</sndbuf>
        </tune>
        <mtu size='9000'/>
      </vut:card>
      <vut:card name='web1' type='network' order='mac source target model filterref alias'>
        <source network='default'/>
        <target dev='web1'/>
        <filterref filter='clean-traffic'>
          <parameter name='CTRL_IP_LEARNING' value='dhcp'/>
        </filterref>
        <alias name='ua-mine'/>
      </vut:card>
      <vut:was setting='source'/>
      <vut:was setting='access'/>
    </vut:cards>
  </metadata>
  <!-- It has one of each kind. -->
  <memory unit='KiB'>2097152</memory>
  <vcpu placement='static'>4</vcpu>
  <os>
    <type arch='x86_64' machine='pc'>hvm</type>
  </os>
  <devices>
    <interface type='vhostuser'>
      <mac address='52:54:00:00:00:02'/>
      <source type='unix' path='/run/vhost-user-tap/web-b8de6908.sock' mode='client'>
        <reconnect enabled='yes' timeout='1'/>
      </source>
      <alias name='ua-web-b8de6908'/>
      <model type='virtio'/>
      <driver queues='4'/>
      <address type='pci' domain='0x0000' bus='0x00' slot='0x03' function='0x0'/>
    </interface>
    <interface type='vhostuser'>
      <mac address='52:54:00:00:00:03'/>
      <source type='unix' path='/run/vhost-user-tap/web1.sock' mode='client'>
        <reconnect enabled='yes' timeout='1'/>
      </source>
      <alias name='ua-mine'/>
      <model type='virtio'/>
    </interface>
    <interface type='network'>
      <mac address='52:54:00:00:00:04'/>
      <source network='macvtap'/>
      <model type='virtio'/>
    </interface>
    <interface type="bridge">
      <source bridge="br0"/>
      <model type="e1000"/>
      <filterref filter="mine"/>
    </interface>
  </devices>
  <qemu:override xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
    <qemu:device alias='ua-web-b8de6908'>
      <qemu:frontend>
        <qemu:property name='ctrl_guest_offloads' type='bool' value='false'/>
        <qemu:property name='host_mtu' type='unsigned' value='9000'/>
      </qemu:frontend>
    </qemu:device>
    <qemu:device alias='ua-mine'>
      <qemu:frontend>
        <qemu:property name='ctrl_guest_offloads' type='bool' value='false'/>
      </qemu:frontend>
    </qemu:device>
  </qemu:override>
</domain>
