<domain type='kvm'>
  <name>web</name>
  <uuid>0b7f3c0e-6c1d-4a58-9a51-3f1d0c6a7b22</uuid>
  <!-- It has one of each kind. -->
  <memory unit='KiB'>2097152</memory>
  <vcpu placement='static'>4</vcpu>
  <os>
    <type arch='x86_64' machine='pc'>hvm</type>
  </os>
  <devices>
    <interface type='bridge'>
      <mac address='52:54:00:00:00:02'/>
      <source bridge='br0'/>
      <vlan>
        <tag id='7'/>
      </vlan>
      <bandwidth>
        <inbound average='1250' peak='5000' burst='1024'/>
        <outbound average='128'/>
      </bandwidth>
      <port isolated='yes'/>
      <model type='virtio'/>
      <driver queues='4'/>
      <filterref filter='clean-traffic'>
        <parameter name='IP' value='192.0.2.2'/>
        <parameter name='IP' value='192.0.2.3'/>
      </filterref>
      <tune>
        <sndbuf>262144</sndbuf>
      </tune>
      <mtu size='9000'/>
      <address type='pci' domain='0x0000' bus='0x00' slot='0x03' function='0x0'/>
    </interface>
    <interface type='network'>
      <mac address='52:54:00:00:00:03'/>
      <source network='default'/>
      <target dev='web1'/>
      <model type='virtio'/>
      <filterref filter='clean-traffic'>
        <parameter name='CTRL_IP_LEARNING' value='dhcp'/>
      </filterref>
      <alias name='ua-mine'/>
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
</domain>
